"""The error that the command line prints as one line."""


class UserError(Exception):
    """Something the user can fix. The message names the cause; no traceback is shown."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code
