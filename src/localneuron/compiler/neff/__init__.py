"""The NEFF format: a 1,024-byte header, then a tar archive of data. `docs/formats.md` describes it."""
