/**
 * The one implementation behind the helpers for {@code jakarta.jms} and {@code javax.jms}. It names
 * the types of neither, so it loads with either alone. It is not for use.
 */
package io.tenantry.internal.jms;
