"""Runs the output parser on text that is cut at every place."""

from itertools import groupby

from hotloop.chat.parser import Parser


def parse(config, pieces):
    parser = Parser(config)
    events = [event for n, piece in enumerate(pieces, 1) for event in parser.push(piece, last=n == len(pieces))]
    merged = []
    for kind, group in groupby(events, key=lambda event: event.kind):
        texts = [event.text for event in group]
        merged += [(kind, text) for text in (texts if kind == "call" else ["".join(texts)])]
    return merged


def at_every_cut(config, text):
    whole = parse(config, [text])
    assert parse(config, [*text, ""]) == whole
    assert all(parse(config, [text[:cut], text[cut:]]) == whole for cut in range(len(text)))
    return whole


def call(name, arguments):
    return [("call", name), ("arguments", arguments)]
