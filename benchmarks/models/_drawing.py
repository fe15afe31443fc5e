import dataclasses

from benchmarks.draws import Sampler


def drawn(bench, *makers):
    """Rows from each function of the bench and a sampler. Each has its own stream, so others may change."""
    rows = []
    for make in makers:
        sampler = Sampler(f"{bench.seed} {make.__name__}")
        for number in range(1, 1 + bench.size(bench.draws, 1)):
            made = make(bench, sampler)
            for row in made if isinstance(made, list) else [made]:
                rows.append(dataclasses.replace(row, title=f"{row.group} #{number}: {row.title}"))
    return rows


def typical_norms(expected):
    """Some rows cancel to almost nothing."""
    norms = expected.norm(dim=-1)
    return norms.clamp(min=norms.mean().item())
