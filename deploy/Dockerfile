# From the repository's root:
#   docker build -f deploy/Dockerfile -t warmlane:0.3.0 .
#   docker run --stop-timeout 310 -p 127.0.0.1:30000:30000 warmlane:0.3.0 --worker-urls http://worker:8000
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked

# It has glibc, which NVML needs, and no shell.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /source/target/release/warmlane /usr/local/bin/warmlane
EXPOSE 30000 29000
# To be scraped from outside, add --prometheus-host 0.0.0.0 and set WARMLANE_ADMIN_TOKEN.
ENTRYPOINT ["/usr/local/bin/warmlane", "serve", "--host", "0.0.0.0"]
