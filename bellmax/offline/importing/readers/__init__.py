"""Tables in any form, from a file, a folder or a data frame, read one column at a time."""
