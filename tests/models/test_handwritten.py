"""Models of the kinds that users write themselves, in each float type and under the default cast."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from against_eager import randomized, relative_error, trace_silently


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.SiLU()
        )
        self.second = nn.Conv2d(outputs, outputs, 3, padding=1, padding_mode="reflect")
        self.time, self.skip = nn.Linear(8, outputs), nn.Conv2d(inputs, outputs, 1)

    def forward(self, x, time):
        return self.second(self.first(x) + self.time(time)[:, :, None, None]) + self.skip(x)


class UNet(nn.Module):
    """Conditioned on a time step, with attention at the bottom and a different way up at each level."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([Residual(3, 4), Residual(4, 8), Residual(8, 8)])
        self.up = nn.ModuleList([Residual(16, 8), Residual(16, 4), Residual(8, 4)])
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.enlarge = nn.ModuleList(
            [
                nn.Upsample(scale_factor=2),
                nn.Upsample(scale_factor=2, mode="bilinear"),
                nn.ConvTranspose2d(4, 4, 2, 2),
            ]
        )

    def forward(self, x, step):
        angles = step[:, None] * torch.exp(-torch.arange(4, device=x.device))
        time, skips = torch.cat([angles.sin(), angles.cos()], 1).to(x.dtype), []
        for block in self.down:
            skips.append(block(x, time))
            x = F.max_pool2d(skips[-1], 2)
        tokens = x.flatten(2).transpose(1, 2)
        x = x + self.attention(tokens, tokens, tokens)[0].transpose(1, 2).reshape(x.shape)
        for enlarge, block, skip in zip(self.enlarge, self.up, reversed(skips), strict=True):
            x = enlarge(x)
            x = F.pad(x, (0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]))
            x = block(torch.cat([x, skip], 1), time)
        return x


class Tagger(nn.Module):
    """A bidirectional LSTM that is pooled by attention over the words that are not padding."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 8, padding_idx=0)
        self.lstm = nn.LSTM(8, 12, 2, batch_first=True, bidirectional=True, dropout=0.3)
        self.score, self.head = nn.Linear(24, 1), nn.Linear(36, 5)

    def forward(self, words):
        self.lstm.flatten_parameters()
        states, (last, _) = self.lstm(self.embedding(words))
        weights = self.score(states).masked_fill(words[:, :, None] == 0, -torch.inf).softmax(1)
        return self.head(torch.cat([(states * weights).sum(1), last[-1]], 1))


class InvertedResidual(nn.Module):
    def __init__(self, channels, kernel, stride):
        super().__init__()
        wide = channels * 3
        self.expand = nn.Sequential(
            nn.Conv2d(channels, wide, 1, bias=False),
            nn.BatchNorm2d(wide),
            nn.ReLU6(inplace=True),
            nn.Conv2d(wide, wide, kernel, stride, kernel // 2, groups=wide, bias=False),
            nn.BatchNorm2d(wide),
            nn.Hardswish(inplace=True),
        )
        self.excite = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(wide, 4, 1),
            nn.PReLU(4),
            nn.Conv2d(4, wide, 1),
            nn.Hardsigmoid(),
        )
        self.project = nn.Sequential(nn.Conv2d(wide, channels, 1, groups=2), nn.ChannelShuffle(2))
        self.skip = nn.AvgPool2d(stride, ceil_mode=True)

    def forward(self, x):
        wide = self.expand(x)
        y = self.project(wide * self.excite(wide))
        y += self.skip(x)
        return y


def mobile_net():
    blocks = (InvertedResidual(8, kernel, stride) for kernel, stride in ((3, 1), (5, 2), (3, 2)))
    head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(), nn.Linear(32, 10)
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), *blocks, *head)


MODELS = {
    "u-net": (UNet, lambda: (torch.randn(2, 3, 18, 21), torch.randint(10, (2,)))),
    "lstm": (
        Tagger,
        lambda: (torch.randint(1, 20, (3, 9)) * (torch.arange(9) < torch.randint(2, 9, (3, 1))),),
    ),
    "squeeze-excite": (mobile_net, lambda: (torch.randn(2, 3, 33, 36),)),
}
# The type, the compiler's flags, and the range of the error against fp32.
PRECISIONS = {
    "fp32": (torch.float32, "--auto-cast=none", 0, 1e-5),
    "default cast": (torch.float32, None, 1e-5, 2e-2),
    "bf16": (torch.bfloat16, None, 1e-4, 3e-2),
    "fp16": (torch.float16, None, 1e-5, 4e-3),
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", MODELS)
def test_model(name, precision):
    (make, make_inputs), (dtype, flags, least, most) = MODELS[name], PRECISIONS[precision]
    torch.manual_seed(0)
    model, inputs = randomized(make()), make_inputs()

    def narrowed(tensors):
        return tuple(x.to(dtype) if x.is_floating_point() else x for x in tensors)

    actual = trace_silently(copy.deepcopy(model).to(dtype), narrowed(make_inputs()), flags)(*narrowed(inputs))
    assert actual.dtype == dtype
    assert least <= relative_error(actual, model(*inputs).detach()) < most
