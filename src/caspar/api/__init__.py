"""The front doors: each joins the model, the compiler and a back end."""
