"""Results as data, tables, plots and pages."""
