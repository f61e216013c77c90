"""Showing samples, in a terminal or as a page."""

import base64
import io
from collections.abc import Sequence
from html import escape
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.text import Text

from datastream.convert.inspect.painting import (
    ATTRIBUTION,
    PaintedText,
    Painter,
    describe,
    strength,
    tokenizer_of,
)
from datastream.errors import SampleError, check_count, printable
from datastream.sample.channel import BUILT_IN, LOSS_MASK
from datastream.sample.images.encoded import decode_image
from datastream.sample.sample import Sample
from datastream.sample.samples import SampleSequence
from datastream.store.dataset import Dataset

OPEN, CLOSE = "\u27e6", "\u27e7"
_RANKED = 10
_LONGEST_SIDE = 640
_POSITIVE, _NEGATIVE, _RAISING = "22 163 110", "59 130 246", "234 88 12"
_STYLE = """
:root { color-scheme: light dark; --ink: light-dark(#111827, #f3f4f6); --faint: light-dark(#667085, #9ca3af) }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); max-width: 62rem; margin: 1rem auto; padding: 0 1rem }
h1 { font-size: 1.15rem; margin: 0 0 .4rem } h2 { font-size: 1rem; margin: 1.1rem 0 .35rem }
h1, h2, td { overflow-wrap: anywhere } small { font-size: .85rem; font-weight: 400; color: var(--faint) }
p { margin: 0; color: var(--faint) } p span { color: var(--ink); padding: .1rem .4rem; margin-right: .3rem }
pre { font: 13px/1.65 ui-monospace, monospace; white-space: pre-wrap; overflow-wrap: anywhere; color: var(--faint);
  margin: 0; padding: .6rem .8rem; border: 1px solid #8884; border-radius: 6px; unicode-bidi: plaintext }
span { border-radius: 3px } pre span:hover { outline: 1px solid var(--ink) }
img { display: block; max-width: 100%; max-height: 20rem; margin: .3rem 0; border-radius: 3px }
.target { color: var(--ink); border-bottom: 2px solid #8889 }
nav { display: grid; grid-template-columns: repeat(auto-fit, minmax(18rem, 1fr)); gap: 0 2rem }
td { padding: 0 .8rem 0 0; vertical-align: top; font-size: .85rem } td:not(:last-child) { white-space: nowrap }
"""


def show_text(
    dataset: Dataset,
    index: int | None = None,
    *,
    by: str | None = None,
    tokenizer: Any = None,
    tokens: bool = False,
    step: int | None = None,
    count: int = 20,
) -> Text:
    """Return a sample as a rich `Text`. Its trained text is in double brackets, so that it needs no colour.

    Args:
        dataset: The dataset.
        index: The sample's number, by default 0.
        by: The channel to colour by. By default advantages, else loss weights, else the mask.
        tokenizer: A transformers tokenizer or its name, if not the one that the dataset names.
        tokens: Lists the tokens one to a line, each with its position, id and value.
        step: In a queue's dataset, shows what that step trained on. `index` then counts among its samples.
        count: The most samples of a step that are shown without an `index`.
    """
    check_count("count", count)
    numbers, samples = _shown_samples(dataset, step)
    indices = range(min(count, len(samples))) if step is not None and index is None else [index or 0]
    chosen = {place: samples[place] for place in indices}
    painter = Painter(samples, tokenizer_of(dataset, tokenizer), by)
    texts = [
        _sample_text(sample, f"Sample {numbers[place]} of {len(dataset):,}", painter, tokens=tokens)
        for place, sample in chosen.items()
    ]
    if step is not None:
        texts.insert(0, Text(f"Step {step} trained on {len(samples):,} samples. Shown: {len(texts):,}.", "bold"))
    return Text("\n\n").join(texts)


def _shown_samples(dataset: Dataset, step: int | None) -> tuple[Sequence[int], SampleSequence]:
    """Return the samples to choose from, with the number of each in the dataset."""
    if step is None:
        return range(len(dataset)), dataset
    from datastream.wire.history import trained_step  # only a queue's dataset pays for the import

    numbers, samples = trained_step(dataset, step)
    return numbers.tolist(), samples


def _sample_text(sample: Sample, title: str, painter: Painter, *, tokens: bool) -> Text:
    name, pieces = painter.channel.name, painter.pieces(sample, join_images=not tokens)
    scale = max((abs(piece.value or 0) for piece in pieces), default=0)
    shown = Text()
    shown.append(printable(f"{title}: {describe(sample)}\n"), "bold")
    if tokens:
        lists = painter.lists(sample)
        shown.append(f"{'position':>8}  {'id':>7}  trained  {name:>12}  text", "dim")
        for piece in pieces:
            ids, value = " ".join(map(str, piece.ids)), "" if piece.value is None else f"{piece.value:.6g}"
            trained = "yes" if piece.is_target else ""
            shown.append(f"\n{piece.position:>8}  {ids:>7}  {trained:7}  {value:>{max(len(name), 12)}}  ")
            shown.append(repr(piece.text), _style(piece, scale, name))
            for position in range(piece.position, piece.position + len(piece.ids)):
                if lists.get(position):
                    shown.append(f"  {lists[position]}", "dim")
        return shown
    is_mask = name == LOSS_MASK.name
    shown.append(f"{OPEN}trained{CLOSE}" + ("" if is_mask else f", with ({name}) wherever it changes") + "\n\n", "dim")
    for is_target, run in groupby(pieces, lambda piece: piece.is_target):
        shown.append(OPEN if is_target else "", "bold")
        for value, same in groupby(run, lambda piece: piece.value):
            if value is not None and not is_mask:
                shown.append(f"({value:.3g})", "dim")
            some = list(same)
            text = printable("".join(piece.text for piece in some)).replace(OPEN, r"\u27e6").replace(CLOSE, r"\u27e7")
            shown.append(text, _style(some[0], scale, name))
        shown.append(CLOSE if is_target else "", "bold")
    return shown


def _style(piece: PaintedText, scale: float, name: str) -> str:
    if not piece.value:
        return "" if piece.is_target else "dim"
    full = (30, 90, 200) if piece.value < 0 else (190, 70, 10) if name == ATTRIBUTION else (15, 120, 80)
    share = strength(piece.value, scale)
    return "bright_white on rgb({},{},{})".format(*(round(60 + (part - 60) * share) for part in full))


def show_html(
    dataset: Dataset,
    indices: Sequence[int] | None = None,
    *,
    by: str | None = None,
    tokenizer: Any = None,
    count: int = 20,
    step: int | None = None,
) -> str:
    """Return a self-contained page of the samples at `indices`, or of the first `count`.

    It is coloured by `attribution` where the dataset has that channel. Without `indices`, a page that is coloured by a
    user's channel also lists and shows the samples with its lowest and highest sums. `step` is as in `show_text`.
    """
    check_count("count", count)
    numbers, samples = _shown_samples(dataset, step)
    painter = Painter(samples, tokenizer_of(dataset, tokenizer), by, defaults=(ATTRIBUTION,))
    title = str(dataset.location).rstrip("/").rpartition("/")[2]
    if step is not None:
        title += f", step {step}"
    if indices is not None:
        from_start = [n + len(samples) if -len(samples) <= n < 0 else n for n in indices]
        return _page(samples, numbers, title, painter, from_start)
    is_score = painter.channel.name not in BUILT_IN and not painter.channel.is_ragged
    return _page(samples, numbers, title, painter, range(min(count, len(samples))), rank=is_score)


def _page(
    dataset: SampleSequence,
    labels: Sequence[int],
    title: str,
    painter: Painter,
    indices: Sequence[int],
    *,
    rank: bool = False,
) -> str:
    """Return a page of the samples at `indices`. `rank` adds those with the lowest and highest sums of the channel."""
    name = painter.channel.name
    is_attribution = name == ATTRIBUTION
    rankings: dict[str, list[int]] = {}
    sums = _sums(dataset, name) if rank else np.empty(0)
    if rank:
        order = np.argsort(sums, kind="stable")[: np.count_nonzero(~np.isnan(sums))].tolist()
        count = min(_RANKED, -(-len(order) // 2))
        notes = (": these lower the query's loss most", ": these raise it most") if is_attribution else ("", "")
        rankings = {f"Lowest sums{notes[0]}": order[:count], f"Highest sums{notes[1]}": order[count:][::-1][:count]}
    shown = dict.fromkeys([*(number for numbers in rankings.values() for number in numbers), *indices])
    samples = {number: dataset[number] for number in shown}
    pieces = {number: painter.pieces(sample) for number, sample in samples.items()}
    values = [piece.value for some in pieces.values() for piece in some if piece.value is not None]
    low, high = min(values, default=0), max(values, default=0)
    scale = max(-low, high)

    def colour(value: float | None) -> str:
        if not value:
            return ""
        hue = _NEGATIVE if value < 0 else _RAISING if is_attribution else _POSITIVE
        return f' style="background:rgb({hue}/{0.5 * strength(value, scale):.2f})"'

    def span(piece: PaintedText) -> str:
        if piece.image:
            return _picture(piece.image, _text(piece.text), piece.position)
        title = f"position {piece.position}, id {' '.join(map(str, piece.ids))}"
        title += "" if piece.value is None else f", {escape(name)} {piece.value:.6g}"
        kind = ' class="target"' if piece.is_target else ""
        text = _text(piece.text).replace("\n", "\u21b5\n")
        return f'<span{kind}{colour(piece.value)} title="{title}">{text}</span>'

    def row(number: int) -> str:
        trained = "".join(piece.text for piece in pieces[number] if piece.is_target)
        link = f'<a href="#sample-{number}">Sample {labels[number]}</a>'
        return f"<tr><td>{link}</td><td>{sums[number]:+.4g}</td><td>{_text(trained[:48])}</td></tr>"

    legend = f'<span class="target"{colour(1 if name == LOSS_MASK.name and scale else None)}>trained</span> not trained'
    if name != LOSS_MASK.name:
        swatches = "".join(f"<span{colour(value)}>{value:.3g}</span>" for value in sorted({low, high}))
        legend += f" &emsp; {escape(name)}: {swatches}"
    if is_attribution:
        legend += " (negative lowers the query's loss, positive raises it)"
    lists = (f"<div><h2>{t}</h2><table>{''.join(map(row, numbers))}</table></div>" for t, numbers in rankings.items())
    sections = (
        f'<h2 id="sample-{number}">Sample {labels[number]} <small>{_text(describe(sample))}</small></h2>\n'
        f"<pre>{''.join(map(span, pieces[number]))}</pre>\n"
        for number, sample in samples.items()
    )
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    if dataset.image_processor:
        policy += "; img-src data:"
    title = _text(title)
    return (
        '<!doctype html>\n<meta charset="utf-8">\n<meta name="viewport" content="width=device-width">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f"<title>{title}</title>\n<style>{_STYLE}</style>\n"
        f"<h1>{title} <small>{len(shown):,} of {len(dataset):,} samples</small></h1>\n"
        f"<p>{legend}</p>\n<nav>{''.join(lists)}</nav>\n{''.join(sections)}"
    )


def _picture(data: bytes, name: str, position: int) -> str:
    """Show an image as the processor is given it, and no larger than a page needs."""
    try:
        image = decode_image("it", data)
    except SampleError as error:
        return f"<span>{name} ({_text(str(error))})</span>"
    kind = "png" if 2 * max(image.size) <= _LONGEST_SIDE else "jpeg"
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    file = io.BytesIO()
    image.save(file, kind, quality=85)
    source = f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
    return f'<img src="{source}" alt="{name}" title="position {position}, {name}">'


def _text(text: str) -> str:
    return escape(printable(text))


def _sums(dataset: SampleSequence, name: str) -> NDArray[np.float64]:
    """Return each sample's sum of a channel, or NaN where it is unset."""
    sums = [np.empty(0)]
    for chunk in dataset.chunks():
        sums.append(np.full(len(chunk), np.nan))
        column = chunk.columns.get(name)
        if column is not None:
            rows = np.repeat(np.arange(len(chunk)), np.diff(column.offsets))
            values = column.values[column.offsets[0] : column.offsets[-1]]
            sums[-1][column.is_set] = np.bincount(rows, values, len(chunk))[column.is_set]
    return np.concatenate(sums)
