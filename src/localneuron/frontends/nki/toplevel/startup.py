"""What `import nki` does: with no release named, it takes the newest, and that one's instance."""

from localneuron.simulations import holds_cores
from localneuron.targets import releases

if not holds_cores():  # A program that already runs keeps its instance.
    releases.take_newest()
VERSION = releases.selected().nki or releases.LATEST.nki
