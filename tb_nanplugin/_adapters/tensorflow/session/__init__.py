"""TF1 graphs. They hold each op's inputs and traceback, so nothing has to be hooked but `Session.run`."""
