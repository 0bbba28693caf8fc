"""From Hydra overrides to frozen, checked dataclasses."""
