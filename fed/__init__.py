"""The fed server, which joins the clients' halves of a splitfed model and sees no row."""
