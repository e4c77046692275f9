"""The child process of `mlir.parse_portable`: turn bytecode that nobody has vouched for into text."""

from localneuron.graph import isolation, mlir


def as_text(data: bytes) -> bytes:
    """The first byte says whether MLIR's writer makes these very bytes of that text."""
    text = mlir.deserialize(data).operation.get_asm(enable_debug_info=True, binary=True)
    return bytes([mlir.to_portable(text.decode(errors="replace")) == data]) + text


if __name__ == "__main__":
    isolation.serve(as_text)
