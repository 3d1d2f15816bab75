import keras
import numpy as np
from keras import layers

from tb_nanplugin import NanCallback
from tests.on_tensorflow.support import place, run_in


def test_the_first_blocks_of_resnet50(tmp_path):
    """They have enough tensors for several groups, and enough slots for those to be sampled."""
    whole = keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), include_top=False)
    pooled = layers.GlobalAveragePooling2D()(whole.get_layer("conv3_block1_out").output)
    model = keras.Model(whole.input, layers.Dense(10, "softmax")(pooled))
    model.compile(keras.optimizers.SGD(1e-4, momentum=0.9), "sparse_categorical_crossentropy", jit_compile=False)
    gamma = model.get_layer("conv3_block1_2_bn").gamma

    def enlarge(batch, logs):
        if batch == 1:
            gamma.assign(np.where(np.arange(128) == 7, 3e38, gamma.numpy()))

    images = np.random.default_rng(0).normal(size=(6, 32, 32, 3)).astype("float32")
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=enlarge), NanCallback(tmp_path)]
    model.fit(images, np.arange(6), batch_size=2, shuffle=False, verbose=0, callbacks=callbacks)
    run = run_in(tmp_path)
    assert place(run.origin) == (2, "forward", "conv3_block1_2_bn", "CPU:0")
    assert (run.origin.replay, run.origin.first_index[-1]) == ("reproduced", 7)
    assert run.attempts[0].tensors > 250


def test_a_compiled_transformer_with_padding_and_a_causal_mask(tmp_path):
    tokens = keras.Input((12,), dtype="int32")
    embed = layers.Embedding(50, 16, mask_zero=True, name="embed")
    h = embed(tokens)
    attention = layers.MultiHeadAttention(2, 8, dropout=0.1, name="attention")
    h = layers.LayerNormalization()(layers.Add()([h, attention(h, h, use_causal_mask=True)]))
    model = keras.Model(tokens, layers.Dense(50)(h))
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=True)
    text = np.random.default_rng(0).integers(1, 49, (64, 12)) * (np.arange(12) < 9)
    text[43, 2] = 49
    embed.embeddings.assign(np.where(np.arange(50)[:, None] == 49, 3e38, embed.embeddings.numpy()))
    model.fit(text, text, batch_size=8, shuffle=False, verbose=0, callbacks=[NanCallback(tmp_path)])
    origin = run_in(tmp_path).origin
    assert (origin.step, origin.phase, origin.tensor, origin.op, origin.rows) == (
        5,
        "forward",
        "attention/query",
        "BatchMatMulV2",
        [3],
    )
