"""Real inputs, on which to compare a precision's answers with those of float32."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics

import numpy as np

Arrays = list[np.ndarray]
_CALIBRATION_SAMPLES = 32


@dataclass(frozen=True)
class Task:
    # A format for the figure that `agreement` gives.
    wording: str
    # Makes the model's inputs, from a generator of random numbers and how many are wanted.
    draw: Callable[[np.random.Generator, int], list[Arrays]]
    count: int
    # From 0 to 1, of the outputs for all samples and of float32's.
    agreement: Callable[[np.ndarray, np.ndarray], float]

    def samples(self) -> list[Arrays]:
        return self.draw(np.random.default_rng(0), self.count)

    def calibration(self) -> list[Arrays]:
        """Other draws from the same source, for the peers that need them."""
        return self.draw(np.random.default_rng(1), _CALIBRATION_SAMPLES)


def embeddings(model: str, length: int) -> Task:
    return Task("{:.5f} cosine", _passages(model, length), 32, cosine)


def next_tokens(model: str, length: int, count: int) -> Task:
    return Task("{:.1%} of tokens", _passages(model, length), count, same_top)


def classes(model: str) -> Task:
    return Task("{:.1%} of classes", _crops(model), 40, same_top)


def cosine(states: np.ndarray, expected: np.ndarray) -> float:
    """The mean over the samples, each embedded as the mean of its tokens' states."""
    a, b = states.mean(-2), expected.mean(-2)
    return float(np.mean((a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)))


def same_top(logits: np.ndarray, expected: np.ndarray) -> float:
    return float(np.mean(logits.argmax(-1) == expected.argmax(-1)))


def relative_error(outputs: np.ndarray, expected: np.ndarray) -> float:
    return float(np.sqrt(np.square(outputs - expected).sum() / np.square(expected).sum()))


def divergence(logits: np.ndarray, expected: np.ndarray) -> float:
    """The mean Kullback-Leibler divergence from the expected distribution, in nats."""
    from scipy.special import log_softmax

    q, p = (log_softmax(each.astype(np.float64), -1) for each in (logits, expected))
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def _passages(model: str, length: int) -> Callable[[np.random.Generator, int], list[Arrays]]:
    """From Python's language reference, which every installation has."""

    def draw(random: np.random.Generator, count: int) -> list[Arrays]:
        import transformers

        tokenizer, words = (
            transformers.AutoTokenizer.from_pretrained(model),
            " ".join(topics.values()).split(),
        )
        starts = random.integers(len(words) - length, size=count)
        texts = [" ".join(words[start : start + length]) for start in starts]
        tokens = np.array(tokenizer(texts, truncation=True, max_length=length)["input_ids"])
        return [[row, np.ones_like(row)] for row in tokens[:, None]]

    return draw


def _crops(model: str) -> Callable[[np.random.Generator, int], list[Arrays]]:
    """Squares from the photographs that come with scikit-image."""

    def draw(random: np.random.Generator, count: int) -> list[Arrays]:
        import transformers
        from skimage import data

        process = transformers.AutoImageProcessor.from_pretrained(model)
        photographs = [
            data.astronaut(),
            data.chelsea(),
            data.coffee(),
            data.rocket(),
            data.stereo_motorcycle()[0],
        ]
        samples = []
        for number in range(count):
            photograph = photographs[number % len(photographs)]
            side = int(min(photograph.shape[:2]) * random.uniform(0.4, 1))
            top, left = (random.integers(size - side + 1) for size in photograph.shape[:2])
            crop = photograph[top : top + side, left : left + side]
            samples.append([np.ascontiguousarray(process(crop, return_tensors="np")["pixel_values"])])
        return samples

    return draw
