"""Random tokens for the tiny models, and the config that reads them."""

import numpy as np

LENGTH, BATCH = 19, 3
SAMPLES = f"""data {{ files: 'tokens.npy' sequence_length: {LENGTH} global_batch_size: {BATCH}
    shuffle: false }}"""
PRETRAINED = "model { pretrained: 'model' } " + SAMPLES
FLOAT64 = "parallelism { data { param_dtype: FLOAT64 } }"
UNCHANGED = "steps: 1 optimizer { learning_rate: 0 }"


def save_tokens():
    tokens = np.random.default_rng(1).integers(101, size=3 * BATCH * LENGTH + 1)
    tokens[5] = 3  # The padding token.
    np.save("tokens.npy", tokens)
    return tokens
