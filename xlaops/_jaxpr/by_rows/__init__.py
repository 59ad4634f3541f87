"""The proof that a program treats each row by itself, and running it on some of the rows."""
