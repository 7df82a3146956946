"""A project with a bug, for the harness to fix."""


def mean(numbers: list[float]) -> float:
    return sum(numbers) / (len(numbers) + 1)
