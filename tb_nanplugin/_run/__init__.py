"""`tb-nanplugin run`: watches a program that is not edited.

`launch` becomes an ordinary `python train.py` whose path holds `startup`, and so do the processes that it starts. There
the `lookout` waits for the program to import a framework, and `on_keras`, `on_torch` and `on_trainers` find its models.
"""
