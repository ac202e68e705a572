FROM python:3.11-slim-trixie AS build
COPY . /source
WORKDIR /source
RUN python -m venv /opt/counterfoil \
 && PIP_CONSTRAINT=constraints.txt /opt/counterfoil/bin/pip install --no-cache-dir .

FROM python:3.11-slim-trixie
# For `backup` and `restore`. Debian 13 has version 17, which can dump servers up to 17.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends postgresql-client \
 && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /data counterfoil \
 && install -d -m 0700 -o counterfoil -g counterfoil /data
COPY --from=build /opt/counterfoil /opt/counterfoil
ENV PATH=/opt/counterfoil/bin:$PATH
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["counterfoil"]
CMD ["serve", "--host", "0.0.0.0"]
