"""Results for people to read: tables, plots, and files for CI systems and spreadsheets."""
