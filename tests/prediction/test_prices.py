"""The built-in prices, and files of a user's own."""

import pytest

from localneuron.analysis.prices import read_prices


def test_prices_are_on_demand_unless_reserved_ones_are_asked_for():
    usual, reserved = read_prices(), read_prices("reserved")
    assert (usual["inf2.xlarge"], reserved["inf2.xlarge"], usual["trn2.48xlarge"]) == (0.7582, 0.328, 35.76)
    assert "on-demand" in usual.sources["inf2.xlarge"] and "reserved" in reserved.sources["inf2.xlarge"]
    assert "Capacity Block" in reserved.sources["trn2.48xlarge"]


@pytest.mark.parametrize(
    "text",
    [
        "instance,usd_per_hour\ninf2.xlarge,0.76",
        '\ufeffOur prices\r\n\r\nRegion;Price;Instance\r\neu;"0,76 $";INF2.xlarge \r\n;;\r\n',
        "instance\tusd per hour\ninf2.xlarge\t$0.76\n",
        "Price, by instance\ninstance;region, zone;price\ninf2.xlarge;eu, a;0,76\n",
        '{"inf2.xlarge": 0.76}',
    ],
)
def test_prices_replace_only_what_they_name(tmp_path, text):
    (tmp_path / "prices").write_bytes(text.encode())
    assert read_prices(tmp_path / "prices") == read_prices() | {"inf2.xlarge": 0.76}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("inf2.xlarge,0,76", "more cells"),
        ("inf2.xlarge,-1", "above 0"),
        ("inf2.xlarge,", "above 0"),
        ("", "no price"),
        ("inf2.xlarge,€1", "dollars"),
        ("inf2.xlarg,1", "Did you mean"),
        ("inf2.xlarge,1\ninf2.xlarge,2", "two prices"),
    ],
)
def test_a_bad_price_is_named(tmp_path, rows, cause):
    (tmp_path / "prices.csv").write_text(f"instance,usd_per_hour\n{rows}\n")
    with pytest.raises(ValueError, match=cause):
        read_prices(tmp_path / "prices.csv")
