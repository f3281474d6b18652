package io.tenantry.internal;

/**
 * A client that the core admitted. It is never closed: an offline subscription still asks about it.
 */
public final class Principal {
  /** What a connection may do. */
  public enum Role {
    TENANT,
    SUPERUSER,
    BRIDGE,
    LOCAL
  }

  public final Role role;

  /** {@code tenant|region|agent}, or {@code local}. */
  public final String identity;

  /** The last second of its certificate. */
  public final long notAfter;

  final Handle handle;

  Principal(long number) {
    handle = new Handle(number);
    String[] read = handle.call(Native::principalRead);
    role = Role.valueOf(read[0]);
    identity = read[1];
    notAfter = Long.parseLong(read[2]);
  }

  public static Principal local() {
    return new Principal(Native.admitLocal());
  }

  public String tenant() {
    return identity.split("\\|")[0];
  }

  /** The broker-wide form of a client id. */
  public String scopeClientId(String id) {
    return handle.call(who -> Native.scopeClientId(who, id));
  }
}
