"""Plain records, errors and settings that every other layer shares."""
