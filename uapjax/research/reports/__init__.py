"""Tables and figures. They need no display, and never interpret users' text as markup."""
