"""Running a failing step again: when to, what to blame, what the outcome means, and the capsule."""
