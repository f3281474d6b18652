package io.tenantry.internal;

/** An order to delete what the broker stores for a removed tenant. */
public final class Purge {
  public final String tenant;

  /** It rises with each purge of the name. */
  public final long number;

  /** The order covers what was stored before this time, in milliseconds. */
  public final long before;

  Purge(String tenant, long number, long before) {
    this.tenant = tenant;
    this.number = number;
    this.before = before;
  }

  /** Whether the name has been given to no later tenant, so that everything under it goes. */
  public boolean coversAll() {
    return before == Long.MAX_VALUE;
  }
}
