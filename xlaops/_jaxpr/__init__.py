"""Reading traced programs, and running them on some of their rows."""
