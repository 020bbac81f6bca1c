"""Errors that tell the user's fault from a peer's. Our own bugs are assertions."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the cure."""


class SettingsError(UserError):
    """A setting is out of range, or at odds with another."""


class MalformedError(Exception):
    """A peer sent, or a file holds, something that breaks the contract."""
