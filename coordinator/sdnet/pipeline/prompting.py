"""What the denoiser is told at each of its calls, once comments, tags, edits and AND are worked out."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from sdnet import text
from sdnet.context import warn
from sdnet.families import Model
from sdnet.families.interface import LoraUse
from sdnet.files.errors import about_option
from sdnet.lookup.prompt_files import lora_for_tag
from sdnet.options import MAX_LORAS, PROMPT_OPTIONS, Lora, OptionError, Options
from sdnet.sampling import Recipe
from sdnet.text import LoraTag, PromptError, dialects, editing, verbatim, wildcards
from sdnet.text.editing import PromptPart, PromptSchedule, Timeline
from sdnet.text.syntax import without_other_tags
from sdnet.text.wildcard_syntax import unescaped

MAX_READINGS = 64  # each is encoded, and held for the whole batch


class Reading(NamedTuple):
    """The texts of one run of the denoiser."""

    prompt: str
    negative: str | None


class Term(NamedTuple):
    reading: Reading
    weight: float = 1.0


class _Pair(NamedTuple):
    parts: tuple[PromptPart, ...]
    negative: PromptSchedule


def with_cells_escaped(options: Options, model: Model) -> Options:
    """Escape what a job file's columns put into the prompts, now that the model's syntax is known."""
    usual = model.defaults.prompt_syntax
    dialect = dialects.DIALECTS[options.prompt_syntax or usual]
    reads_brackets = usual != dialects.PLAIN and options.emphasis != "none"
    changes = {
        name: wildcards.escaped(verbatim.escaped_for(unescaped(prompt), dialect, reads_brackets=reads_brackets))
        for name in PROMPT_OPTIONS
        if verbatim.is_masked(prompt := getattr(options, name))
    }
    return options.updated(changes | {"hires": options.hires}) if changes else options


class Prompting:
    def __init__(self, options: Options, model: Model) -> None:
        self._options, self._label = options, model.label
        self.syntax = options.prompt_syntax or model.defaults.prompt_syntax
        self.dialect = dialects.DIALECTS[self.syntax]
        self._embeds_guidance = model.defaults.embeds_guidance
        self.readings: dict[Reading, None] = {}  # all that `calls` has given
        parts, self._tags = self._positive(options.prompt)
        self._first = self._hires = _Pair(parts, self._negative(options.negative_prompt))
        if options.hires and options.hires_prompt:
            parts, own = self._positive(options.hires_prompt)
            self._hires = self._hires._replace(parts=parts)
            if own != self._tags:
                warn(
                    "the hires pass keeps the first prompt's LoRAs, though the hires prompt names others",
                    field="hires_prompt",
                )
        if options.hires and options.hires_negative_prompt:
            self._hires = self._hires._replace(negative=self._negative(options.hires_negative_prompt))

    def _cleaned(self, prompt: str) -> tuple[str, list[LoraTag]]:
        prompt = dialects.without_comments(wildcards.literal(prompt), self.dialect)
        prompt, found = text.extract_loras(prompt, self.dialect.simple_loras)
        dialects.warn_of_unsupported_syntax(prompt, self.syntax, self._label)
        return without_other_tags(prompt) if self.dialect.schedules else prompt, found

    def _positive(self, prompt: str) -> tuple[tuple[PromptPart, ...], list[LoraTag]]:
        prompt, found = self._cleaned(prompt)
        return editing.parse_parts(prompt) if self.dialect.schedules else (PromptPart((prompt,)),), found

    @about_option("negative_prompt")
    def _negative(self, prompt: str) -> PromptSchedule:
        prompt, ignored = self._cleaned(prompt)
        if ignored:
            warn(
                "a LoRA in the negative prompt is ignored",
                field="negative_prompt",
                remedy="put it in the prompt, with a negative weight",
            )
        return editing.parse(prompt) if self.dialect.schedules else (prompt,)

    @cached_property
    def tagged(self) -> dict[str, Path]:
        """The file for each name in a LoRA tag."""
        return {tag.name: lora_for_tag(self._options, tag.name) for tag in self._tags}

    def words(self, prompt: str) -> str:
        """A prompt without its comments and tags, so that it can be put into another."""
        return self._cleaned(prompt)[0]

    def tagged_loras(self) -> list[Lora]:
        return [Lora(self.tagged[tag.name], *tag[1:]) for tag in self._tags]

    def loras(self) -> list[LoraUse]:
        """Those of --lora, and then the prompt's."""
        options = self._options
        if (count := len(options.lora) + len(self._tags)) > MAX_LORAS:
            raise OptionError(f"a picture may use {MAX_LORAS} LoRAs, not {count}", field="lora")
        return [
            LoraUse(lora.path, lora.weight, lora.text_weight, lora.rank, self.dialect.simple_loras)
            for lora in (*options.lora, *self.tagged_loras())
        ]

    def calls(self, recipe: Recipe, steps: int, earlier: Recipe | None) -> Iterator[list[tuple[Term, ...]]]:
        """For each step, the terms of each of its calls. The first term has the negative prompt, if that is needed.

        `earlier` is the recipe of the pass before, if this is hires fix.
        """
        (parts, negative), order = self._hires if earlier else self._first, recipe.sampler.order
        before = earlier.steps * earlier.sampler.order if earlier else 0
        timeline = Timeline(recipe.steps * order, before, self.dialect.old_timeline)
        guided = recipe.guided or [part.weight for part in parts] != [1]

        def terms(call: int) -> tuple[Term, ...]:
            avoided = editing.text_at(negative, call, timeline) if guided else None
            found = tuple(
                Term(Reading(editing.text_at(part.schedule, call, timeline), None if number else avoided), part.weight)
                for number, part in enumerate(parts)
            )
            self.readings |= dict.fromkeys(term.reading for term in found)
            if len(self.readings) > MAX_READINGS:
                raise PromptError(f"the prompts' edits and alternations come to more than {MAX_READINGS} texts")
            return found

        for step in range(steps):
            yield [terms(step * order + call) for call in range(order if step < steps - 1 else 1)]

    def warn_of_idle_negative(self) -> None:
        is_read = any(reading.negative is not None for reading in self.readings)
        if self.readings and not is_read and any(str(node).strip() for node in self._first.negative):
            if self._embeds_guidance:
                warn(
                    f"the negative prompt has no effect on {self._label}, which has its guidance built in",
                    field="negative_prompt",
                )
            else:
                warn(
                    "the negative prompt has no effect at guidance 1",
                    field="negative_prompt",
                    remedy="raise the guidance to use it",
                    usage="raise --cfg-scale to use it",
                )
