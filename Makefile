LAB = tests/lab/lab
# End-to-end tests mostly wait, so more of them run at once than there are cores.
THREADS ?= 10

.PHONY: demo test packaging lint down

demo:
	$(LAB) up
	$(LAB) exec tests/demo/run

# `make test ONLY=rollback` runs the tests whose names contain that.
test:
	$(LAB) up argo flux
	cargo fetch --locked
	$(LAB) exec cargo test --release --offline -- --test-threads $(THREADS) $(ONLY)

packaging:
	$(LAB) up
	$(LAB) tool tests/packaging

lint:
	cargo fmt --check
	$(LAB) tool cargo clippy --release --locked --all-targets -- --deny warnings
	shellcheck $$(grep -rlE '^#!/bin/(ba)?sh' .ci tests)
	$(LAB) tool actionlint

down:
	$(LAB) down
