"""Secrets are masked however a command or a message spells them, and other text is kept."""

import shlex

import pytest

from localneuron import masking


@pytest.mark.parametrize(
    "arguments",
    [
        "--header 'X-Api-Key: {}'",
        "-H 'Authorization: Basic {}'",
        "-H 'Cookie: id=1; session={}'",
        "--cfg '{{token: {}, lr: 1}}'",
        "--cfg 'password = {}'",
        "--opts HUB.TOKEN {}",
        "--set secret {}",
        "--api-keys first {}",
        "--api-keys=first {}",
        "--db postgres://u:a/b@{}@host/db",
        r"--password 'a\{}'",
    ],
)
def test_a_secret_argument_is_masked_in_the_command_and_in_messages(arguments):
    line = f"python app.py {arguments.format('hidden_value')} --steps 5"
    for words in (shlex.split(line), ["sh", "-c", line]):
        masked = " ".join(masking.mask_command(words))
        assert "hidden_" not in masked and "app.py" in masked and masked.endswith("--steps 5")
        message = f"bad arguments: {shlex.split(line)}"
        assert "hidden_" not in masking.mask_text(message, masking.secrets_of(words))


@pytest.mark.parametrize(
    "text",
    ["api_key: {}, lr: 1", "password = {}", "{{token: {}}}", "clientSecret: '{}'", "Authorization: Token {}"],
)
def test_a_setting_in_a_message_is_masked(text):
    assert masking.mask_text(text.format("s3cr3t")) == text.format("...")
    line = f'load("config", "debug: 1, {text}")'
    assert masking.mask_code(line.format("s3cr3t")) == line.format("...")


def test_text_that_only_resembles_a_secret_is_kept():
    for text in (
        "KeyError: 'weight'",
        "Missing keys: bias",
        "unknown key: lr",
        "past_key_values: expected a tuple",
        "pad_token: None",
        "max_tokens: 512",
        "http://localhost:8000/users/me@example.com",
    ):
        assert masking.mask_text(text) == text
    words = ["launch", "--token", "abc", "train.py", "--lr", "1"]
    assert masking.mask_command(words) == ["launch", "--token", "...", "train.py", "--lr", "1"]
