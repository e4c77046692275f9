"""What the screen shows, and what each key does to it. Every name is drawn as `Text`, never as markup."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from localneuron.analysis.units import in_bytes
from localneuron.cli.neuron_monitor import groups
from localneuron.cli.neuron_monitor.groups import Period
from localneuron.observe.activity.records import Process
from localneuron.runtime_log import printable
from localneuron.simulations import current_simulation
from localneuron.targets import releases

_HOST = {
    "tensors": "Tensors",
    "constants": "Constants",
    "dma_buffers": "DMA Buffers",
    "application_memory": "App. Memory",
}
_DEVICE = {
    "tensors": "Tensors",
    "constants": "Constants",
    "model_code": "Model Code",
    "runtime_memory": "Runtime Memory",
    "model_shared_scratchpad": "Model Scratchpad",
}
_CELL_WIDTH, _BAR_WIDTH, _TAG_WIDTH = 26, 8, 24
_OTHER_LINES = 8  # The rules, the title, the vCPUs, the tree's heading and the tabs.


class _Branch(NamedTuple):
    label: str
    nbytes: int
    children: Sequence["_Branch"] = ()
    model_id: str = ""


def _leaves(sizes: dict[str, int]) -> list[_Branch]:
    return [_Branch(label, sizes[key]) for key, label in _DEVICE.items() if sizes.get(key, 0) > 0]


def _tree(memories: Sequence[groups.Table]) -> list[_Branch]:
    """Build the memory tree: devices, their cores, and each core's models and other memory."""
    devices: dict[int, list[_Branch]] = {}
    per_device = current_simulation().instance.cores_per_device
    for memory in memories:
        breakdown = memory["neuron_runtime_used_bytes"]["usage_breakdown"]
        for core, sizes in breakdown["neuroncore_memory_usage"].items():
            (device, nc), models, rest = divmod(int(core), per_device), [], Counter(sizes)
            for model in memory["loaded_models"]:
                place = model["subgraphs"]["sg_00"]
                if (place["neuron_device_index"], place["neuroncore_index"]) == (device, nc):
                    own = place["memory_used_bytes"]["usage_breakdown"]["neuron_device"]
                    models.append(
                        _Branch(model["name"], sum(own.values()), _leaves(own), str(model["model_id"]))
                    )
                    rest -= Counter(own)
            branch = _Branch(f"NC {nc}", sum(sizes.values()), models + _leaves(rest))
            devices.setdefault(device, []).append(branch)
    return [
        _Branch(f"ND {device}", sum(core.nbytes for core in cores), sorted(cores))
        for device, cores in sorted(devices.items())
    ]


def _heading(title: str) -> Rule:
    return Rule(Text(title, "bold"), align="left", style="dim")


def _wrapped(items: Sequence[Text], width: int) -> list[Text]:
    lines = [Text(no_wrap=True)]
    for item in items:
        if lines[-1].cell_len and lines[-1].cell_len + item.cell_len > width:
            lines.append(Text(no_wrap=True))
        lines[-1].append_text(item)
    return lines


@dataclass
class Screen:
    period: Period
    tab: str | None = None  # A process's key, or None for all.
    shows_flops: bool = False
    cursor: int = 0
    is_expanded: bool = False
    toggled: set[tuple[str, ...]] = field(default_factory=set)  # The branches that are the other way.
    _paths: list[tuple[str, ...]] = field(default_factory=list)

    @property
    def _running(self) -> list[Process]:
        return [process for process in self.period.end.device.processes.values() if process.is_alive]

    def press(self, key: str) -> None:
        tabs = [None, *(process.key for process in self._running)]
        at = tabs.index(self.tab) if self.tab in tabs else 0
        if key == "f":
            self.shows_flops = not self.shows_flops
        elif key == "x":
            self.is_expanded, self.toggled = not self.is_expanded, set()
        elif key in ("a", "d"):
            self.tab = tabs[(at + (1 if key == "d" else -1)) % len(tabs)]
        elif key in list("123456789")[: len(tabs)]:
            self.tab = tabs[int(key) - 1]
        elif key in ("up", "down"):
            self.cursor = max(min(self.cursor + (1 if key == "down" else -1), len(self._paths) - 1), 0)
        elif key in ("left", "right") and self._paths:
            change = self.toggled.discard if (key == "right") == self.is_expanded else self.toggled.add
            change(self._paths[self.cursor])

    def render(self, width: int, height: int) -> RenderableType:
        if self.tab not in {process.key for process in self._running}:
            self.tab = None
        shown = [process for process in self._running if self.tab in (None, process.key)]
        memories = [groups.memory_used(self.period, process) for process in shown]
        cores, summary = self._cores(shown, width), self._summary(memories, width)
        version = groups.neuron_hardware_info()["neuroncore_version"]
        place = f"{current_simulation().instance.id} ({current_simulation().instance.type.name})"
        return Group(
            Text(f"neuron-top {releases.selected().tools} running on {place}", "bold", no_wrap=True),
            _heading(f"NeuronCore {version} Utilization (predicted)"),
            *cores,
            _heading("VCPU Utilization"),
            self._vcpus(shown),
            _heading("Memory Usage Summary (the device's is predicted)"),
            *summary,
            _heading("Memory Usage Details"),
            self._details(memories, max(height - _OTHER_LINES - len(cores) - len(summary), 1)),
            self._tabs(width),
        )

    def _cores(self, shown: Sequence[Process], width: int) -> list[Text]:
        instance, used, cells = current_simulation().instance, dict[str, groups.Table](), []
        per_device = instance.cores_per_device
        for process in shown:
            used |= groups.neuroncore_counters(self.period, process)["neuroncores_in_use"]
        count = len(instance.visible_devices) * per_device
        # Bars are left out where they would push the rest off the screen.
        bar_width = _BAR_WIDTH if count <= 8 * (width // _CELL_WIDTH) else 0
        for core in (d * per_device + nc for d in instance.visible_devices for nc in range(per_device)):
            counters = used.get(str(core), {})
            share, flops = counters.get("neuroncore_utilization", 0), counters.get("flops", 0)
            figure = f"{flops / 1e12:5.2f} TF" if self.shows_flops else f"{share:6.2f}%"
            bar = "|" * -int(-share * bar_width // 100)
            parts = f"NC{core:<3}", (f"[{bar:<{bar_width}}]" if bar_width else "", "green"), f"{figure:>8}  "
            cells.append(Text.assemble(*parts, style="" if counters else "dim"))
        return _wrapped(cells, width)

    def _vcpus(self, shown: Sequence[Process]) -> Text:
        own = [groups.neuron_runtime_vcpu_usage(self.period, process)["vcpu_usage"] for process in shown]
        rows = {"System": [groups.vcpu_usage(self.period)["average_usage"]], "Runtime": own}
        parts = (
            f"{name} vCPU Usage [{sum(u['user'] for u in uses):6.2f}%,{sum(u['system'] for u in uses):6.2f}%]"
            for name, uses in rows.items()
        )
        return Text("   ".join(parts), no_wrap=True)

    def _summary(self, memories: Sequence[groups.Table], width: int) -> list[Text]:
        host, device, lines = Counter[str](), Counter[str](), []
        for memory in memories:
            breakdown = memory["neuron_runtime_used_bytes"]["usage_breakdown"]
            host.update(breakdown["host"])
            for sizes in breakdown["neuroncore_memory_usage"].values():
                device.update(sizes)
        for title, sizes, labels in ("Host", host, _HOST), ("Device", device, _DEVICE):
            items = [Text(f"{title + ' Used Memory':<20}Total: {in_bytes(sizes.total())}  ", "cyan")]
            items += [Text(f"{label}: {in_bytes(sizes[key])}  ") for key, label in labels.items()]
            lines += _wrapped(items, width)
        return lines

    def _rows(
        self, branches: Sequence[_Branch], above: tuple[str, ...] = ()
    ) -> Iterator[tuple[tuple[str, ...], _Branch, bool]]:
        for branch in branches:
            path = (*above, branch.model_id or branch.label)
            yield path, branch, (is_open := self.is_expanded != (path in self.toggled))
            if is_open:
                yield from self._rows(branch.children, path)

    def _details(self, memories: Sequence[groups.Table], height: int) -> Table:
        rows = list(self._rows(_tree(memories)))
        self._paths, self.cursor = [path for path, *_ in rows], min(self.cursor, max(len(rows) - 1, 0))
        table = Table(box=None, expand=True, pad_edge=False)
        table.add_column("", ratio=1, no_wrap=True)
        for name in ("Model ID", "Host Memory", "Device Memory"):
            table.add_column(name, justify="right", no_wrap=True)
        first = max(self.cursor - height + 1, 0)
        for index, (path, branch, is_open) in list(enumerate(rows))[first : first + height]:
            mark = ("[-] " if is_open else "[+] ") if branch.children else "    "
            label = Text("  " * (len(path) - 1) + mark + printable(branch.label))
            style = "reverse" if index == self.cursor else ""
            table.add_row(label, branch.model_id, in_bytes(0), in_bytes(branch.nbytes), style=style)
        return table

    def _tabs(self, width: int) -> Text:
        tags = {None: "all"} | {process.key: printable(process.tag)[:_TAG_WIDTH] for process in self._running}
        tabs = [
            Text(f">[{number}] {tag}< ", "bold green") if key == self.tab else Text(f" [{number}] {tag}  ")
            for number, (key, tag) in enumerate(tags.items(), 1)
        ]
        at = list(tags).index(self.tab)
        while at and sum(tab.cell_len for tab in tabs[: at + 1]) > width:
            tabs, at = tabs[1:], at - 1
        keys = Text(" f: FLOPS  x: expand  a/d: tabs  q: quit", "dim")
        return Text.assemble(*tabs, keys, no_wrap=True, overflow="crop")
