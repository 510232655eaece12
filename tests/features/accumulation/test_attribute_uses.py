"""Which attributes a batch's code adds to, sets or reads."""

from nbdist.features.together.accumulation.attribute_uses import uses_in


class Counting:
    def step(self, n):
        self.tokens += n
        self.sums["loss"] = self.sums.get("loss", 0) + n
        self.last = n * self.scale
        self.product *= n
        self.note(n)

    def note(self, n):
        self.sizes.append(n)

    def evaluate(self):
        self.evaluations += 1


def test_sums_last_values_and_reads_are_told_apart():
    uses, _ = uses_in(Counting(), ["step"])

    assert uses["self.tokens"] == uses["self.sums"] == {"added"}
    assert uses["self.last"] == {"set"}
    assert uses["self.scale"] == uses["self.product"] == {"read"}


def test_only_the_methods_that_a_batch_calls_are_read():
    uses, _ = uses_in(Counting(), ["step"])
    without_notes, _ = uses_in(Counting(), ["step"], skipped=["note"])

    assert uses["self.sizes"] == {"added"}
    assert "self.evaluations" not in uses
    assert "self.sizes" not in without_notes
