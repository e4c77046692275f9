"""The SDK's lower layer, as the real clients reach it."""

from pathlib import Path


def test_a_long_sequence_goes_through_the_attention_kernel(launch):
    launch(Path(__file__).with_name("programs") / "long_prompt.py")
