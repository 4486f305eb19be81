"""What the ledgers of older formats lack."""


def ledger_has_prompts(release_format: int) -> bool:
    """Format 1 wrote only units, so its releases must be read to learn where each prompt went."""
    return release_format > 1
