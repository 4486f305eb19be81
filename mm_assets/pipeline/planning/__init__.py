"""What a build has to do, why, and at what cost."""
