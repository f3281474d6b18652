package io.tenantry.activemq;

import javax.management.openmbean.TabularData;

/**
 * The plugin's state, at {@code io.tenantry:type=Plugin,broker="<name>"}. Counts run from the
 * broker's start.
 */
public interface StatusMBean {
  /** {@code ENFORCE} or {@code AUDIT}. In audit mode the counts are of what would have happened. */
  String getMode();

  /** The broker's own identity. */
  String getIdentity();

  /** {@code ok}, or why the identity is expired, revoked or not being refreshed. */
  String getHealth();

  /** The seconds until the broker's own leaf expires, or -1 if it has no identity directory. */
  long getSecondsToExpiry();

  /** Open connections. */
  int getConnections();

  /** Connections that were refused. */
  long getRefusals();

  /** Connections that were closed for a revocation, an expiry or a loss of scope. */
  long getClosures();

  /** Operations that were denied, or refused for a limit. */
  long getDenials();

  /** Messages that a bridge brought and that went into quarantine. */
  long getQuarantined();

  /** Questions that were put to the native core. A steady producer adds none. */
  long getNativeDecisions();

  /** How far the broker has followed its region's tenant policies, or 0 if it has none. */
  long getPolicyCursor();

  /**
   * A row for each tenant that the broker has met, with its use beside each limit. A limit of -1 is
   * none.
   */
  TabularData getTenants();
}
