package io.tenantry.internal;

import java.util.EnumSet;
import java.util.Set;

/**
 * A client that the core admitted. It has no {@code close}, because an offline durable subscription
 * still asks about its last client.
 */
public final class Principal {
  /** What a connection may do. */
  public enum Role {
    TENANT,
    SUPERUSER,
    BRIDGE,
    LOCAL
  }

  /** What a tenant's limits count, in the core's order. */
  public enum Quota {
    CONNECTIONS,
    SUBSCRIPTIONS,
    DESTINATIONS,
    BYTES,
    RATE
  }

  public final Role role;

  /** {@code tenant|region|agent}, with {@code ~holder} for a ticket, or {@code local}. */
  public final String identity;

  /** Null for a local client. */
  public final String tenant;

  /** The last second of its certificate. */
  public final long notAfter;

  /** The second from which its holder may have renewed the certificate. */
  public final long renewsFrom;

  public final boolean holdsTicket;

  /** Whether it shares its client ids with no other client of its tenant. */
  public final boolean hasOwnClientIds;

  final Handle handle;
  private final Set<Quota> quotas = EnumSet.noneOf(Quota.class);

  Principal(
      long handle,
      String role,
      String identity,
      String tenant,
      long notAfter,
      boolean holdsTicket,
      boolean hasOwnClientIds) {
    this.handle = new Handle(handle);
    this.role = Role.valueOf(role);
    this.identity = identity;
    this.tenant = tenant;
    this.notAfter = notAfter;
    this.renewsFrom = this.handle.call(Native::renewsFrom);
    this.holdsTicket = holdsTicket;
    this.hasOwnClientIds = hasOwnClientIds;
    for (Quota quota : Quota.values()) {
      if (this.handle.call(who -> Native.quotaBinds(who, quota.ordinal()))) {
        quotas.add(quota);
      }
    }
  }

  public static Principal local() {
    return Native.admitLocal();
  }

  /** Whether this client is refused at the limit on a quota. */
  public boolean isBoundBy(Quota quota) {
    return quotas.contains(quota);
  }

  /** The form in which a broker stores who made a durable subscription. */
  public String asHolder() {
    return handle.call(Native::holderOf);
  }

  /** The broker-wide form of a client id. */
  public String scopeClientId(String id) {
    return handle.call(who -> Native.scopeClientId(who, id));
  }
}
