# Any image with Rust, a C compiler, a static glibc and the public CA certificates will do.
ARG BUILDER=rust:1-bookworm

FROM ${BUILDER} AS build
# `quick` builds in a third of the time, to test the image and not to run it.
ARG PROFILE=release
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY crates crates
# With an explicit target, the flag reaches the binary and not the build's own tools.
RUN target="$(rustc --print host-tuple)" \
 && RUSTFLAGS="-C target-feature=+crt-static" cargo build --profile "$PROFILE" --locked --target "$target" \
 && mkdir -p /image/etc/ssl/certs /image/usr/bin /volume/data \
 && cp "target/$target/$PROFILE/weirgate" /image/usr/bin/ \
 && cp /etc/ssl/certs/ca-certificates.crt /image/etc/ssl/certs/ \
 && echo "hosts: files dns" > /image/etc/nsswitch.conf \
 && chmod 700 /volume/data \
 && rm -rf target

FROM scratch
COPY --from=build /image /
COPY --from=build --chown=65532:65532 /volume /
USER 65532:65532
# Loopback would be out of reach in a container. From elsewhere the admin port takes only TLS.
ENV WEIRGATE_DATA_DIR=/data \
    WEIRGATE_CERTS_DIR=/certs \
    WEIRGATE_ADMIN_LISTEN=0.0.0.0:8080 \
    WEIRGATE_COMMAND="docker exec {container} weirgate"
VOLUME /data
EXPOSE 8883 8443 8080
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["weirgate", "health"]
ENTRYPOINT ["weirgate"]
CMD ["serve"]
