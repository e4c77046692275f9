"""What instances cost for an hour, in US dollars, with the source and the date of each figure."""

from typing import NamedTuple


class Price(NamedTuple):
    usd_per_hour: float
    source: str  # The kind of rate, its region, its date and who published it.


def _rows(source: str, rates: dict[str, float]) -> dict[str, Price]:
    return {name: Price(rate, source) for name, rate in rates.items()}


# docs/sizing.md has the addresses. AWS sells Trn2 as Capacity Blocks, and lists no on-demand rate for it.
# No price of Trn3, trn2n or trn2u is public.
ON_DEMAND = {
    **_rows(
        "on-demand, us-east-1, December 2025 (instances.vantage.sh)",
        {
            "inf1.xlarge": 0.228,
            "inf1.2xlarge": 0.362,
            "inf1.6xlarge": 1.18,
            "inf1.24xlarge": 4.721,
            "inf2.xlarge": 0.7582,
            "inf2.8xlarge": 1.96786,
            "inf2.24xlarge": 6.49063,
            "inf2.48xlarge": 12.98127,
            "trn1.2xlarge": 1.34375,
            "trn1.32xlarge": 21.5,
            "trn1n.32xlarge": 24.78,
        },
    ),
    **_rows("Capacity Block, sa-east-1, August 2026 (alpharomercoma/torchneuronx)", {"trn2.3xlarge": 2.235}),
    **_rows("Capacity Block, us-east-2, November 2025 (instances.vantage.sh)", {"trn2.48xlarge": 35.76}),
}
RESERVED = ON_DEMAND | _rows(
    "reserved, us-east-1, June 2025 (AWS Neuron's benchmark pages)",
    {
        "inf1.xlarge": 0.110,
        "inf1.2xlarge": 0.174,
        "inf1.6xlarge": 0.567,
        "inf1.24xlarge": 2.269,
        "inf2.xlarge": 0.328,
        "inf2.8xlarge": 0.850,
        "inf2.24xlarge": 2.804,
        "inf2.48xlarge": 5.608,
        "trn1.2xlarge": 0.512,
        "trn1.32xlarge": 8.197,
    },
)
PRICE_LISTS = {"on-demand": ON_DEMAND, "reserved": RESERVED}
