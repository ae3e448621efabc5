"""Guesses how to sample a model from its file's name, because a distilled model has the tensors of an ordinary one."""

from __future__ import annotations

import re
from itertools import pairwise
from typing import NamedTuple

MOST_STEPS = 16  # a larger number in a name counts the steps of training

# These words say how a file is stored, and nothing about what it draws.
_PACKAGING = re.compile(
    r"\d+|[a-z]|fp|bf|int|iq|xs|xxs|nl|ud|fn|gguf|scaled|mixed|convrot|sdnq|pruned|ema|emaonly|fix|fixed|full|baked|vae"
    r"|bakedvae|unet|lora|weights|pytorch|comfy|comfyui|ui|converted|diffusers|rank|dim|steps?|cfg|aio|safetensors"
)
_ARCHITECTURES = {
    "sd",
    "xl",
    "sdxl",
    "sdv",
    "ssd",
    "base",
    "flux",
    "klein",
    "krea",
    "anima",
    "qwen",
    "image",
    "edit",
    "fun",
}
_METHODS = {"turbo", "lightning", "hyper", "lcm", "dmd", "tcd", "distill", "distilled"}
_NEGATIONS = {"no", "non", "not", "de", "un", "without"}
# A word begins at these places, although neither the letter case nor a separator shows it.
_HIDDEN_BREAKS = re.compile(
    r"(?=turbo|lightning|distill)|(?<=xl)(?=lcm|hyper|dmd)|(?<=hyper)(?=sd)|(?<=tcd)(?=sd)|(?<=\bz)(?=image)",
    re.IGNORECASE,
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")


class Guess(NamedTuple):
    """A preset that was chosen from a file's name."""

    preset: str
    reason: str  # a clause for the user, such as "'mix_turbo' is named like a few-step model"
    steps: int | None = None  # it replaces the preset's steps
    otherwise: str = "none"  # the preset to give if the guess is wrong


class ParsedName:
    """The words of a name without its folder and suffix. `mixXL_v21Turbo` has mix, xl, v, 21 and turbo."""

    def __init__(self, text: str) -> None:
        self.text = text
        spaced = _HIDDEN_BREAKS.sub(" ", re.sub("LoRA|(?<=lcm)lora|(?<=LCM)lora", " lora ", text))
        self.words = [word.lower() for word in _WORD.findall(spaced)]

    def guess(self, preset: str, what: str, steps: int | None = None, otherwise: str = "none") -> Guess:
        return Guess(preset, f"{self.text} is named like {what}", steps, otherwise)

    def says(self, word: str) -> bool:
        """Whether the name has this word, other than in a negation such as "non-turbo"."""
        return word in self.words and not self.denies(word)

    def denies(self, word: str) -> bool:
        return any(before in _NEGATIONS and each == word for before, each in pairwise(self.words))

    @property
    def steps(self) -> int | None:
        match = re.search(r"(?<!\d)(?<!\bv )([1-9]\d?) steps?\b", " ".join(self.words))
        return int(match[1]) if match and int(match[1]) <= MOST_STEPS else None

    @property
    def descriptive_words(self) -> list[str]:
        """The words other than those for the precision, the container and the version."""
        return [word for word in self.words if not _PACKAGING.fullmatch(word)]

    @property
    def is_plain(self) -> bool:
        """Whether it names only a method and an architecture, as the method's own makers do."""
        return set(self.descriptive_words) <= _METHODS | _ARCHITECTURES | {"to"}

    def lora_method(self) -> str | None:
        """Return the distillation method of a LoRA. A LoRA of lightning bolts has other words and no step count."""
        method = next((word for word in self.words if word in _METHODS and self.says(word)), None)
        if self.steps or (method == "lcm" and "lcm lora" in " ".join(self.words)):
            return method
        if not self.is_plain:
            return None
        if method in ("turbo", "lightning"):  # LightningXL is a style, and sdxl_lightning is not
            return method if _ARCHITECTURES.intersection(self.words[: self.words.index(method)]) else None
        return method if method != "hyper" or "sd" in self.words or "sdxl" in self.words else None

    def checkpoint_method(self) -> str | None:
        """Return the distillation method of a checkpoint.

        A fine-tune has the method after its own name. In HyperRealism or turbo_cars, the word is part of the name.
        """
        if self.words[:2] == ["lightning", "fusion"] or self.text.lower().startswith("turbovision"):
            return "turbo"  # two well-known exceptions
        words = self.descriptive_words
        for index, word in enumerate(words):
            if word not in _METHODS or word.startswith("distill") or self.denies(word):
                continue
            may_be_adjective = word == "hyper" or (index == 0 and word in ("turbo", "lightning"))
            describes_next = not set(words[index + 1 : index + 2]) <= _METHODS | _ARCHITECTURES | {"dpm", "dpmsde"}
            if self.steps or not (may_be_adjective and describes_next):
                return word
        return None
