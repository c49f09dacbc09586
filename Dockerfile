FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends protobuf-compiler libprotobuf-dev
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY .cargo .cargo
COPY src src
COPY job-templates/setup/roles.yaml job-templates/setup/
RUN cargo build --release --locked
COPY .ci/image-root .
RUN ./image-root target/release/stepback /image

# No shell and no package manager, and nothing in it needs to be written to.
FROM scratch
COPY --from=build /image /
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/stepback"]
