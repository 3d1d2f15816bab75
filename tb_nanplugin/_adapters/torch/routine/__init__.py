"""Most steps, and most calls of a model, are like the one before and healthy. Then nothing of them is needed again.

So their passes and ops are only written into a `journal`, a gauge tells that all is finite, and the journal is dropped.
At anything else it is played into `observe`, which goes on as if it had heard it all. Nothing is judged here.
"""
