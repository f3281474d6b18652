package io.tenantry;

import io.tenantry.internal.Handle;
import io.tenantry.internal.Native;
import java.time.Duration;
import java.util.Collection;
import java.util.Objects;

/**
 * A region's CA inside a host program, which enrols nodes over a handshake of its own.
 *
 * @see Node#request
 */
public final class RegionCa implements AutoCloseable {
  private final Handle handle;

  private RegionCa(String region, String pem) {
    handle = new Handle(Native.caOpen(region, pem));
  }

  /** A new CA, which rolls over by itself each year. */
  public static RegionCa generate(String region) {
    return new RegionCa(region, null);
  }

  /** The CA that {@link #toPem} stored. */
  public static RegionCa fromPem(String region, String pem) {
    return new RegionCa(region, Objects.requireNonNull(pem));
  }

  /** The certificate and the private key. Keep it secret. */
  public String toPem() {
    return handle.call(ca -> Native.caPem(ca, true));
  }

  /** The certificate alone, as PEM. */
  public String certificate() {
    return handle.call(ca -> Native.caPem(ca, false));
  }

  /**
   * Certifies the key of a PEM request, and takes nothing else from it. Only {@code _broker} has
   * hosts.
   */
  public String issue(String request, Identity identity, Duration lifetime, String... hosts) {
    return handle.call(
        ca -> Native.caIssue(ca, request, identity.toString(), hosts, lifetime.getSeconds()));
  }

  /** The bundle of a node that trusts this CA alone, and none of the enrolments with these UIDs. */
  public String bundle(Collection<String> revokedUids) {
    return handle.call(ca -> Native.caBundle(ca, revokedUids.toArray(new String[0])));
  }

  @Override
  public void close() {
    handle.close();
  }
}
