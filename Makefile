LAB = tests/lab/lab
# End-to-end tests mostly wait, so more of them run at once than there are cores.
THREADS ?= 10
FUZZ_SECONDS ?= 60

.PHONY: demo test sweep fuzz bench packaging lint down

demo:
	$(LAB) up
	$(LAB) exec tests/demo/run

# `make test ONLY=rollback` runs the tests whose names contain that.
test:
	$(LAB) up argo flux
	cargo fetch --locked
	$(LAB) exec cargo test --release --offline -- --test-threads $(THREADS) $(ONLY)

sweep:
	$(LAB) up argo flux
	cargo fetch --locked
	SWEEP_ALL=1 $(LAB) exec cargo test --release --offline --test e2e -- --test-threads 8 --nocapture sweep::$(ONLY)

fuzz:
	$(LAB) install
	$(LAB) tool .ci/fuzz/run $(FUZZ_SECONDS) $(ONLY)

# `make bench ONLY=etcd` runs one part. docs/performance.md names them.
bench:
	$(LAB) up argo
	cargo fetch --locked
	$(LAB) exec cargo bench --offline --bench peers -- $(ONLY)

packaging:
	$(LAB) up
	$(LAB) tool tests/packaging

lint:
	cargo fmt --check
	cargo fmt --check --manifest-path .ci/fuzz/Cargo.toml
	$(LAB) tool cargo clippy --release --locked --all-targets -- --deny warnings
	$(LAB) tool cargo clippy --release --locked --manifest-path .ci/fuzz/Cargo.toml -- --deny warnings
	shellcheck $$(grep -rlE '^#!/bin/(ba)?sh' .ci tests)
	$(LAB) tool actionlint

down:
	$(LAB) down
