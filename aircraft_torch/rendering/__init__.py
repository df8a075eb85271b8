"""Tables, plots and HTML pages. They know nothing of the reports that use them."""
