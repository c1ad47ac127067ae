"""This module defines the errors that a command reports as one message, without a traceback."""


class UserError(Exception):
    """Reports a mistake that the user can mend: a bad flag, file, record, model or mesh."""


class RunError(Exception):
    """Reports that a run was set up correctly and can't go on, as when the disk is full."""
