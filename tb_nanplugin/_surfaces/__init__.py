"""The TensorBoard plugin, the report and the command line. All show one diagnosis."""
