"""Starts, records, stops, resumes and reads training runs."""
