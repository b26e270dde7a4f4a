"""How a fast route declines a model or a call, which then runs on the model's own code."""


class Unsupported(Exception):
    """Its message follows the word "because": the cause, and the cure if there is one."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)
