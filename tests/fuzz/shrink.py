"""Making a failing case smaller, one step at a time, for as long as it fails in the same way."""

from dataclasses import replace

from tests.fuzz.case import ArraySpec, mentions


def shrink(case, still_fails):
    progress = True
    while progress:
        progress, place = False, 0
        while place < len(candidates := list(_smaller(case))):
            if still_fails(candidates[place]):
                case, progress = candidates[place], True
            else:
                place += 1
    return case


def _smaller(case):
    for body in _edits(case.body):
        if "tile.grid" in "".join(statement.text for statement in body):
            yield replace(case, body=body)
    for name in case.options:
        yield replace(case, options={key: value for key, value in case.options.items() if key != name})
    for name in (changes := case.options.get("plan", ())):
        yield replace(case, options={"plan": tuple(change for change in changes if change != name)})
    for spec in dict.fromkeys(case.used_parameters().values()):
        if isinstance(spec, ArraySpec) and spec.placement != "pitched":
            plain = replace(spec, placement="pitched")
            yield replace(case, parameters={name: plain if s == spec else s for name, s in case.parameters.items()})


def _edits(statements):
    """The statements with one of them dropped, simplified or edited inside. The last go first, as fewest need them."""
    for place in reversed(range(len(statements))):
        before, statement, after = statements[:place], statements[place], statements[place + 1 :]
        yield before + _without(after, set(statement.defines))
        if statement.simpler:
            yield (*before, replace(statement, text=statement.simpler, simpler=None), *after)
        if statement.text.startswith("if") and statement.body:
            yield before + statement.body + after
        for part in "body", "orelse":
            for edited in _edits(getattr(statement, part) or ()):
                yield (*before, replace(statement, **{part: edited}), *after)


def _without(statements, names):
    """The statements that do not depend on `names`."""
    kept = []
    for statement in statements:
        if any(mentions(statement.text, name) for name in names):
            names = names | set(statement.defines)
        else:
            body = statement.body and _without(statement.body, names)
            kept.append(replace(statement, body=body, orelse=_without(statement.orelse, names)))
    return tuple(kept)
