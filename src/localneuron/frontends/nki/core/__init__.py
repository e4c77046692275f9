"""The tracer under any NKI surface: tensors, index tiles, masks, scopes and instruction emission."""
