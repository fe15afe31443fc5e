"""Selection: the greatest elements of rows, nearest neighbours, and sampling."""
