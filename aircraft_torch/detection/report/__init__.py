"""`DetectionReport`: the analyses as tables, sentences, plots and a page."""
